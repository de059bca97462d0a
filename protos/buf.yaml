version: v2
lint:
  use:
    - STANDARD
  except:
    - SERVICE_SUFFIX # The service is GpuStats, not GpuStatsService.
breaking:
  use:
    - FILE
