"""Mechanisms in MuJoCo and PyBullet."""
