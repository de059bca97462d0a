# Build from the repository's root: docker build -f deploy/Dockerfile -t gpustat-svc .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md deploy/constraints.txt /source/
COPY gpustat_svc /source/gpustat_svc
COPY clients/python /source/clients/python
RUN python -m venv /opt/gpustat-svc \
    && /opt/gpustat-svc/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[extender]'

FROM python:3.13-slim
COPY --from=build /opt/gpustat-svc /opt/gpustat-svc
# The image has no driver. The `utility` capability makes NVIDIA's runtime mount the host's
# libnvidia-ml.so.1. NVIDIA_VISIBLE_DEVICES is left unset, so whoever runs the image picks the GPUs.
ENV PATH=/opt/gpustat-svc/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=utility
# Mount a volume here, so that faults and cordons outlast the container.
ENV STATE_DIRECTORY=/var/lib/gpustat-svc
RUN install -d -o 65534 -g 65534 -m 0770 $STATE_DIRECTORY
USER 65534:65534
ENTRYPOINT ["gpustat-svc"]
CMD ["serve"]
