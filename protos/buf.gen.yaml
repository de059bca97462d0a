# Generates Go messages into build/go. See "The generated stubs" in docs/clients.md.
# For the service's stubs, add protoc-gen-go-grpc to the plugins. Other languages have their own.
version: v2
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example.com/yourmodule/gen # Make this the import path of the output in your module.
plugins:
  - local: protoc-gen-go
    out: build/go
    opt: paths=source_relative
