"""A small Kubernetes client for controllers: API calls, credentials, objects and an informer."""
