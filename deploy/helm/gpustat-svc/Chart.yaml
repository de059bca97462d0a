apiVersion: v2
name: gpustat-svc
description: An agent on each GPU node, and a scheduler that does not over-commit shared GPUs
version: 0.3.0
appVersion: "0.3.0"
