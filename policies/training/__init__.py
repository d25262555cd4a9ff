"""Trains a policy through the stages and the polish."""
