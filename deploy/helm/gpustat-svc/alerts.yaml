# Prometheus alert rules. Without the Prometheus Operator, list this file under rule_files.
#
# An alert keeps its identity when a pod is replaced. Each rule takes the node's name from
# gpustat_info, and keeps only the labels that it lists. The part that reads ALERTS keeps the alert
# firing while its source restarts, much as keep_firing_for does from Prometheus 2.42 on. That needs
# the two recording rules to run first, in the same group.
#
# The chart replaces each number that has the name of one of its thresholds in a comment.
groups:
  - name: gpustat-svc
    rules:
      # 1 for a node whose agent was seen in the last 15 minutes, but has not been steady for two.
      - record: node:gpustat_agent_restarting:max
        expr: |-
          max by (node) (last_over_time(gpustat_info[15m]))
          unless on (node) (
            gpustat_info and gpustat_info offset 2m
            unless on (job, instance) min_over_time(up[2m]) == 0
            unless on (job, instance) changes(gpustat_driver_up[2m]) > 0
            unless on (job, instance) resets(gpustat_sampler_runs_total[2m]) > 0
          )
      # The same for the controller.
      - record: cluster:gpustat_controller_restarting:max
        expr: |-
          max(last_over_time(gpustat_controller_info[15m]))
          unless on () (
            gpustat_controller_info and gpustat_controller_info offset 2m
            unless on (job, instance) min_over_time(up[2m]) == 0
            unless on (job, instance) changes(gpustat_controller_synced[2m]) > 0
          )

      - alert: GpuAgentDown
        expr: |-
          group by (node) (
            # The agent's target fails, and that is not another node's pod with its former address.
            (
              last_over_time(gpustat_info[1d]) and on (job, instance) up == 0
              unless on (node) (gpustat_info and on (job, instance, node) up)
            )
            # Its target was replaced or is gone, but another target or kube-state-metrics has the node.
            or (
              last_over_time(gpustat_info[1d]) unless on (node) gpustat_info
              and on (node) (last_over_time(up{node!=""}[2m]) or kube_node_info)
            )
            # The controller also knows the nodes whose agent has never run.
            or gpustat_controller_agent_up == 0
            or ALERTS{alertname="GpuAgentDown", alertstate="firing"}
            and on () cluster:gpustat_controller_restarting:max
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The GPU agent of {{ $labels.node }} does not answer Prometheus or the controller."
      - alert: GpuDriverUnreadable
        expr: |-
          group by (job, node, code) (
            gpustat_driver_error{code!="PAUSED"} * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuDriverUnreadable", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} cannot read its GPU driver: {{ $labels.code }}."
          # A remedy is looked up and is no label, because a new wording would make a new alert.
          description: &remedy >-
            {{ range printf "group by (remedy) (last_over_time(gpustat_remedy_info{code=%q, UUID=%q}[15m])
            and on (job, instance) last_over_time(gpustat_info{node=%q}[15m]))"
            $labels.code $labels.UUID $labels.node | query }}{{ .Labels.remedy }} {{ end -}}
            `gpustat-svc doctor` on that node tells more.
      - alert: GpuReadingsStale
        expr: |-
          max by (job, node) (
            gpustat_sample_age_seconds * on (job, instance) group_left (node) gpustat_info
            > 120 # readingAgeSeconds
            or ALERTS{alertname="GpuReadingsStale", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The GPU readings of {{ $labels.node }} are out of date."
      - alert: GpuUnhealthy
        # Somebody already knows about a GPU that is cordoned.
        expr: |-
          group by (job, node, gpu, UUID, state) (
            (gpustat_gpu_health{state="unhealthy"} == 1) * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuUnhealthy", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
          unless on (UUID) gpustat_gpu_condition{code="CORDONED"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} should get no work."
          # One fault often causes several conditions. They share an alert, so that it pages once.
          # While the agent is away, the latest conditions are listed.
          description: &causes >-
            {{ range printf "group by (code, remedy) (gpustat_remedy_info{UUID=%[1]q}
            or on (UUID) last_over_time(gpustat_remedy_info{UUID=%[1]q}[15m]))"
            $labels.UUID | query | sortByLabel "code" }}{{ .Labels.code }}: {{ .Labels.remedy }} {{ end -}}
            `gpustat-svc show` on that node tells more.
      - alert: GpuNodeFault
        expr: |-
          group by (job, node, code) (
            gpustat_node_condition * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuNodeFault", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} has the fault {{ $labels.code }}, even if its GPUs look healthy."
          description: *remedy
      - alert: GpuHealthUnknown
        expr: |-
          group by (job, node, gpu, UUID, code) (
            gpustat_gpu_condition{code=~"HEALTH_CHECK_FAILED|FAULTS_UNKNOWN"}
            * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuHealthUnknown", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ if eq $labels.code "FAULTS_UNKNOWN" -}}
            The stored faults of GPU {{ $labels.gpu }} of {{ $labels.node }} cannot be read,
            {{- else -}}
            The health queries of GPU {{ $labels.gpu }} of {{ $labels.node }} fail,
            {{- end }} so it gets no work.
          description: *remedy
      - alert: GpuDegraded
        expr: |-
          group by (job, node, gpu, UUID, state) (
            (gpustat_gpu_health{state="degraded"} == 1) * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuDegraded", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is slowed down or needs care."
          description: *causes
      - alert: SharedGpuNearlyFull
        # Tenants are counted too, because KAI's pods and Slurm's jobs hold no replica.
        expr: |-
          group by (job, node, gpu, UUID, GPU_I_ID) (
            (
              100 * DCGM_FI_DEV_FB_FREE / (DCGM_FI_DEV_FB_FREE + DCGM_FI_DEV_FB_USED)
              < 2 # freeMemoryPercent
              and on (job, instance, UUID, GPU_I_ID) (
                sum by (job, instance, UUID, GPU_I_ID) (gpustat_replicas_held) > 1
                or count by (job, instance, UUID, GPU_I_ID) (gpustat_tenant_used_bytes > 0) > 1
              )
            ) * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="SharedGpuNearlyFull", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Several pods or jobs share GPU {{ $labels.gpu }} of {{ $labels.node }}, and it is full."
          description: "gpustat_tenant_used_bytes shows who uses what."
      - alert: GpuLeaseOverrun
        expr: |-
          max by (job, node, gpu, UUID, GPU_I_ID, mig_uuid) (
            gpustat_lease_overrun_bytes * on (job, instance) group_left (node) gpustat_info
            > 1024 * 1024 * 256 # leaseOverrunMiB
            or ALERTS{alertname="GpuLeaseOverrun", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A holder on GPU {{ $labels.gpu }} of {{ $labels.node }} uses more than it leased."
          description: "`gpustat-svc show` names the holder."
      - alert: GpuCdiSpecBroken
        expr: |-
          max by (job, node, code) (
            gpustat_cdi_findings{level="error"} * on (job, instance) group_left (node) gpustat_info
            or ALERTS{alertname="GpuCdiSpecBroken", alertstate="firing"}
            and on (node) node:gpustat_agent_restarting:max
          )
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "New containers on {{ $labels.node }} may not get a working GPU: {{ $labels.code }}."
          description: "`gpustat-svc doctor` on that node names the CDI spec and a fix."

      - alert: GpuControllerNotSynced
        expr: |-
          group by (job) (
            gpustat_controller_synced == 0
            or ALERTS{alertname="GpuControllerNotSynced", alertstate="firing"}
            and on () cluster:gpustat_controller_restarting:max
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The GPU controller cannot list or watch the API server."
          description: "The nodes' conditions and taints may be stale. Its log has the cause."
      - alert: GpuControllerWritesFailing
        expr: |-
          max by (job) (
            gpustat_controller_failing_writes > 0
            or ALERTS{alertname="GpuControllerWritesFailing", alertstate="firing"}
            and on () cluster:gpustat_controller_restarting:max
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The GPU controller cannot update some nodes."
          description: "Their conditions and taints are stale. Its log has the cause."
      - alert: GpuNodeTaintWithheld
        expr: |-
          group by (job, node) (
            gpustat_controller_taint_withheld == 1
            or ALERTS{alertname="GpuNodeTaintWithheld", alertstate="firing"}
            and on () cluster:gpustat_controller_restarting:max
          )
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.node }} has a sick GPU and still gets pods, because too many nodes are tainted."
          description: "Look for a cause that the nodes share. Cordon this one, or raise --max-tainted-nodes."
      - alert: GpuDeviceTaintsNotServed
        expr: |-
          group by (job) (
            gpustat_controller_device_taints_served == 0
            or ALERTS{alertname="GpuDeviceTaintsNotServed", alertstate="firing"}
            and on () cluster:gpustat_controller_restarting:max
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The cluster serves no DeviceTaintRules, so no sick GPU is tainted."
          description: "Turn on the feature gates for device taints, or use --taint-nodes instead."
