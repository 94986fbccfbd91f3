# Part of prometheus-adapter's configuration. Every server replica reports the same value, hence `max`.
externalRules:
  - seriesQuery: vnodeslice_ring_utilization
    resources:
      overrides:
        ring_namespace: {resource: namespace}
    metricsQuery: max by (ring) (<<.Series>>{<<.LabelMatchers>>})
