"""The controller: laws, features and limiter, on any array backend."""
