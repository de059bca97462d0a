"""A small Kubernetes client for controllers: API calls, credentials, an informer and quantities."""
