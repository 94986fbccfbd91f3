# `make alerts` runs these. Each alert fires on its fault, and none on a healthy installation.
rule_files: [rules.json]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - {series: 'vnodeslice_cache_in_touch{instance="a"}', values: 1+0x40}
      - {series: 'vnodeslice_cache_in_touch{instance="b"}', values: 1+0x40}
      - {series: 'vnodeslice_planner{instance="a"}', values: 1+0x40}
      - {series: 'vnodeslice_planner{instance="b"}', values: 0+0x40}
      - {series: 'vnodeslice_ring_unowned_slices{ring="failover"}', values: 0+0x28 9 9 0+0x10}
      - {series: 'vnodeslice_ring_unopened_slices{ring="slow-list"}', values: 0+0x28 9 9 0+0x10}
      - {series: 'vnodeslice_ring_failing_watches{ring="upgrade"}', values: 0+0x25 1+0x4 0+0x10}
      - {series: 'vnodeslice_ring_held_back_slices{ring="lifted"}', values: 1+0x20 0+0x20}
      - {series: 'vnodeslice_ring_failing_keys{ring="retrying"}', values: 0+0x15 3+0x14 0+0x10}
      - {series: 'vnodeslice_ring_backlogged_members{ring="starting"}', values: 0+0x15 3+0x14 0+0x10}
      - {series: 'vnodeslice_ring_members_differ{ring="rollout"}', values: 0 1+0x29 0+0x10}
      - {series: 'vnodeslice_ring_deferred_slices{ring="long-handlers"}', values: 4+0x40}
      - {series: 'vnodeslice_ring_oldest_move_seconds{ring="slow"}', values: 119+0x40}
      - {series: 'vnodeslice_ring_member_changes_total{change="left"}', values: 0+5x40}
      - {series: 'vnodeslice_ring_member_changes_total{change="expired"}', values: 0+0x20 2+0x20}
      - {series: 'vnodeslice_deadline_seconds', values: 7+0x40}
      - {series: 'vnodeslice_requests_total{resource="heartbeats", code="201"}', values: 0+100x40}
      - {series: 'vnodeslice_requests_total{resource="heartbeats", code="503"}', values: 0+1x40}
      - {series: 'vnodeslice_budget_limit{budget="slices", scope="server"}', values: 100+0x40}
      - {series: 'vnodeslice_budget_used{budget="slices", scope="server"}', values: 89+0x40}
      - {series: 'vnodeslice_budget_refusals_total{budget="slices", scope="server"}', values: 3+0x40}
      - {series: 'vnodeslice_certificate_expiration_timestamp_seconds', values: 2592000+0x40}
      - {series: 'vnodeslice_audit_lines_dropped_total', values: 0+0x5 9+0x35}
      - {series: 'vnodeslice_members_refused_total{reason="full"}', values: 0+0x24 50+50x5 300+0x10}
      - {series: 'vnodeslice_members_refused_total{reason="concurrency"}', values: 0+50x40}
      - {series: 'vnodeslice_etcd_db_size_bytes{member="m"}', values: 79+0x40}
      - {series: 'vnodeslice_etcd_quota_bytes{member="m"}', values: 100+0x40}
      - {series: 'vnodeslice_etcd_up{member="m"}', values: 1+0x40}
      - {series: 'vnodeslice_etcd_alarm{member="m", alarm="NOSPACE"}', values: 0+0x40}
      - {series: 'vnodeslice_etcd_wal_fsync_duration_seconds_bucket{member="m", le="0.008"}', values: 0+9x40}
      - {series: 'vnodeslice_etcd_wal_fsync_duration_seconds_bucket{member="m", le="+Inf"}', values: 0+9x40}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
  - name: broken
    interval: 1m
    input_series:
      - {series: 'vnodeslice_cache_in_touch{instance="a"}', values: 1+0x40}
      - {series: 'vnodeslice_cache_in_touch{instance="b"}', values: 0+0x40}
      - {series: 'vnodeslice_planner', values: 0+0x40}
      - {series: 'vnodeslice_ring_unowned_slices{instance="a", ring_namespace="n", ring="web"}', values: 9+0x40}
      - {series: 'vnodeslice_ring_unowned_slices{instance="b", ring_namespace="n", ring="web"}', values: 9+0x40}
      - {series: 'vnodeslice_ring_unopened_slices{instance="a", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_failing_watches{instance="a", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_held_back_slices{instance="a", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_failing_keys{instance="a", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_failing_keys{instance="b", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_backlogged_members{instance="a", ring_namespace="n", ring="web"}', values: 2+0x40}
      - {series: 'vnodeslice_ring_members_differ{instance="a", ring_namespace="n", ring="web"}', values: 1+0x40}
      - {series: 'vnodeslice_ring_oldest_move_seconds', values: 0+60x40}
      - {series: 'vnodeslice_ring_member_changes_total{change="expired"}', values: 0+0x20 3+0x20}
      - {series: 'vnodeslice_deadline_seconds', values: 0+0x40}
      - {series: 'vnodeslice_requests_total{resource="heartbeats", code="201"}', values: 0+100x40}
      - {series: 'vnodeslice_requests_total{resource="heartbeats", code="429"}', values: 0+10x40}
      - {series: 'vnodeslice_budget_limit{budget="slices", scope="server"}', values: 100+0x40}
      - {series: 'vnodeslice_budget_used{budget="slices", scope="server"}', values: 91+0x40}
      - {series: 'vnodeslice_budget_refusals_total{budget="slices", scope="server"}', values: 0+1x40}
      - {series: 'vnodeslice_certificate_expiration_timestamp_seconds', values: 86400+0x40}
      - {series: 'vnodeslice_audit_lines_dropped_total', values: 0+0x20 9+0x20}
      - {series: 'vnodeslice_members_refused_total{reason="full"}', values: 0+2x40}
      - {series: 'vnodeslice_etcd_db_size_bytes{member="m"}', values: 81+0x40}
      - {series: 'vnodeslice_etcd_quota_bytes{member="m"}', values: 100+0x40}
      - {series: 'vnodeslice_etcd_up{member="m"}', values: 1+0x40}
      - {series: 'vnodeslice_etcd_up{member="silent"}', values: 0+0x40}
      - {series: 'vnodeslice_etcd_alarm{member="m", alarm="NOSPACE"}', values: 1+0x40}
      - {series: 'vnodeslice_etcd_wal_fsync_duration_seconds_bucket{member="m", le="0.256"}', values: 0+9x40}
      - {series: 'vnodeslice_etcd_wal_fsync_duration_seconds_bucket{member="m", le="+Inf"}', values: 0+9x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="VnodesliceSlicesUnowned"}'}
          - {value: 1, labels: '{alertname="VnodesliceSlicesNotOpen"}'}
          - {value: 1, labels: '{alertname="VnodesliceWatchFailing"}'}
          - {value: 1, labels: '{alertname="VnodesliceSliceHeldBack"}'}
          - {value: 1, labels: '{alertname="VnodesliceKeysFailing"}'}
          - {value: 1, labels: '{alertname="VnodesliceBacklog"}'}
          - {value: 1, labels: '{alertname="VnodesliceMembersDiffer"}'}
          - {value: 1, labels: '{alertname="VnodesliceMoveStuck"}'}
          - {value: 1, labels: '{alertname="VnodesliceMembersLost"}'}
          - {value: 1, labels: '{alertname="VnodesliceMemberPaused"}'}
          - {value: 1, labels: '{alertname="VnodesliceLastReplica"}'}
          - {value: 1, labels: '{alertname="VnodesliceNoPlanner"}'}
          - {value: 1, labels: '{alertname="VnodesliceHeartbeatsFailing"}'}
          - {value: 1, labels: '{alertname="VnodesliceMembersRefused"}'}
          - {value: 1, labels: '{alertname="VnodesliceAuditLinesDropped"}'}
          - {value: 1, labels: '{alertname="VnodesliceBudgetRefusing"}'}
          - {value: 1, labels: '{alertname="VnodesliceBudgetNearlyUsed"}'}
          - {value: 1, labels: '{alertname="VnodesliceCertificateExpiring"}'}
          - {value: 1, labels: '{alertname="VnodesliceCertificateAboutToExpire"}'}
          - {value: 1, labels: '{alertname="VnodesliceEtcdSpaceLow"}'}
          - {value: 1, labels: '{alertname="VnodesliceEtcdAlarm"}'}
          - {value: 1, labels: '{alertname="VnodesliceEtcdMemberDown"}'}
          - {value: 1, labels: '{alertname="VnodesliceEtcdSlowDisk"}'}
    alert_rule_test:
      - alertname: VnodesliceSlicesUnowned
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, ring_namespace: "n", ring: web}
            exp_annotations:
              summary: 9 slices of n/web have no owner.
              description: Their keys are not being reconciled. The Ring's Ready condition says why.
      - alertname: VnodesliceKeysFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, ring_namespace: "n", ring: web}
            exp_annotations:
              summary: 2 keys of n/web keep failing.
              description: List them with `vnodeslice why web --failing -n n`.
  - name: nothing to scrape
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {value: 1, labels: '{alertname="VnodesliceDown"}'}
