# Prometheus alert rules. Without the Prometheus Operator, list this file under rule_files.
# Each rule takes the node's name from gpustat_info, because an instance is often only an address.
groups:
  - name: gpustat-svc
    rules:
      - alert: GpuAgentDown
        expr: >-
          max by (job, instance, node) (last_over_time(gpustat_info[1d]))
          and on (job, instance) up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The GPU agent of {{ $labels.node }} cannot be scraped."
      - alert: GpuDriverUnreadable
        expr: >-
          gpustat_driver_error{code!="PAUSED"}
          * on (job, instance) group_left (node) gpustat_info
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} cannot read its GPU driver: {{ $labels.code }}."
          description: "`gpustat-svc doctor` on that node gives the cause and a fix."
      - alert: GpuReadingsStale
        expr: >-
          (gpustat_sample_age_seconds > 120)
          * on (job, instance) group_left (node) gpustat_info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The GPU readings of {{ $labels.node }} are over two minutes old."
      - alert: GpuUnhealthy
        # Somebody already knows about a GPU that is cordoned.
        expr: >-
          (gpustat_gpu_health{state="unhealthy"} == 1)
          * on (job, instance) group_left (node) gpustat_info
          unless on (instance, UUID) gpustat_gpu_condition{code="CORDONED"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} should get no work."
          description: "gpustat_gpu_condition has the cause."
      - alert: GpuNodeFault
        expr: >-
          gpustat_node_condition
          * on (job, instance) group_left (node) gpustat_info
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} has the fault {{ $labels.code }}, even if its GPUs look healthy."
          description: "`gpustat-svc show` on that node gives the cause and a remedy."
      - alert: GpuHealthUnknown
        expr: >-
          gpustat_gpu_condition{code=~"HEALTH_CHECK_FAILED|FAULTS_UNKNOWN"}
          * on (job, instance) group_left (node) gpustat_info
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ if eq $labels.code "FAULTS_UNKNOWN" -}}
            The stored faults of GPU {{ $labels.gpu }} of {{ $labels.node }} cannot be read,
            {{- else -}}
            The health queries of GPU {{ $labels.gpu }} of {{ $labels.node }} fail,
            {{- end }} so it gets no work.
          description: "`gpustat-svc show` on that node gives a remedy."
      - alert: GpuDegraded
        expr: >-
          (gpustat_gpu_health{state="degraded"} == 1)
          * on (job, instance) group_left (node) gpustat_info
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is slowed down or needs care."
          description: "gpustat_gpu_condition has the cause."
      - alert: SharedGpuNearlyFull
        expr: >-
          (gpustat_replicas_held > 1) * on (job, instance) group_left (node) gpustat_info
          and on (instance, UUID)
          DCGM_FI_DEV_FB_FREE / (DCGM_FI_DEV_FB_FREE + DCGM_FI_DEV_FB_USED) < 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Several pods share GPU {{ $labels.gpu }} of {{ $labels.node }}, and it is full."
          description: "gpustat_tenant_used_bytes shows who uses what."
      - alert: GpuLeaseOverrun
        expr: >-
          (gpustat_lease_overrun_bytes > 256 * 1024 * 1024)
          * on (job, instance) group_left (node) gpustat_info
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A holder on GPU {{ $labels.gpu }} of {{ $labels.node }} uses more than it leased."
          description: "`gpustat-svc show` names the holder."
