# Without the Prometheus Operator, save the contents of `spec` as a rule file.
# Every replica reports every ring and every etcd member, so these rules use `max by` and never `sum`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vnodeslice
  namespace: vnodeslice-system
spec:
  groups:
    - name: vnodeslice-rings
      rules:
        - alert: VnodesliceSlicesUnowned
          expr: max by (ring_namespace, ring) (vnodeslice_ring_unowned_slices) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value }} slices of {{ $labels.ring_namespace }}/{{ $labels.ring }} have no owner."
            description: Their keys are not being reconciled. The Ring's Ready condition says why.
        - alert: VnodesliceSlicesNotOpen
          expr: max by (ring_namespace, ring) (vnodeslice_ring_unopened_slices) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value }} slices of {{ $labels.ring_namespace }}/{{ $labels.ring }} have an owner that does not work on them."
            description: Their keys are not being reconciled. The Ring's Ready condition names the member and the cause.
        - alert: VnodesliceWatchFailing
          expr: max by (ring_namespace, ring) (vnodeslice_ring_failing_watches) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Members of {{ $labels.ring_namespace }}/{{ $labels.ring }} cannot read a resource that they watch.
            description: Changes to it are missed. Run `vnodeslice doctor`, which names the resource and the error.
        - alert: VnodesliceSliceHeldBack
          expr: max by (ring_namespace, ring) (vnodeslice_ring_held_back_slices) > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $value }} slices of {{ $labels.ring_namespace }}/{{ $labels.ring }} are held back, because their owners keep dying."
            description: Their keys are not being reconciled. The Ring's CrashLoop condition names the slices.
        - alert: VnodesliceKeysFailing
          expr: max by (ring_namespace, ring) (vnodeslice_ring_failing_keys) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} keys of {{ $labels.ring_namespace }}/{{ $labels.ring }} keep failing."
            description: List them with `vnodeslice why {{ $labels.ring }} --failing -n {{ $labels.ring_namespace }}`.
        - alert: VnodesliceBacklog
          expr: max by (ring_namespace, ring) (vnodeslice_ring_backlogged_members) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: On {{ $value }} members of {{ $labels.ring_namespace }}/{{ $labels.ring }}, keys wait over a minute for a worker.
            description: Add replicas or workers, or make the handlers faster.
        - alert: VnodesliceMembersDiffer
          # Members may differ during a rollout.
          expr: max by (ring_namespace, ring) (vnodeslice_ring_members_differ) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The members of {{ $labels.ring_namespace }}/{{ $labels.ring }} watch different things.
            description: Some keys may never be reconciled. The Ring's MembersDiffer condition says who differs in what.
        - alert: VnodesliceMoveStuck
          # This is longer than the default warm timeout, and than it takes to evict an owner that does not drain.
          # The metric leaves out moves that wait for running work, since their keys are still served.
          expr: max by (ring_namespace, ring) (vnodeslice_ring_oldest_move_seconds) > 180
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: A slice of {{ $labels.ring_namespace }}/{{ $labels.ring }} is stuck in a handoff.
            description: The keys of a Draining slice are not reconciled. Run `vnodeslice doctor`.
        - alert: VnodesliceMembersLost
          expr: |
            max by (ring_namespace, ring, change) (
              increase(vnodeslice_ring_member_changes_total{change=~"expired|evicted"}[15m])
            ) > 2.5
          labels: {severity: warning}
          annotations:
            summary: Members of {{ $labels.ring_namespace }}/{{ $labels.ring }} keep being {{ $labels.change }}.
            description: Look for crashes, OOM kills and handlers that hang. The Ring's Events name the members.
        - alert: VnodesliceMemberPaused
          expr: vnodeslice_deadline_seconds == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} has no lease, and is not reconciling."
            description: The pod's log and its /readyz endpoint say what it is waiting for.
    - name: vnodeslice-server
      rules:
        - alert: VnodesliceDown
          expr: absent(vnodeslice_cache_in_touch == 1)
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No server replica is up and in sync with etcd, or none can be scraped.
            description: Every member pauses, and no namespace can finish deleting. Run `vnodeslice doctor`.
        - alert: VnodesliceLastReplica
          expr: sum(vnodeslice_cache_in_touch) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Only one server replica is left.
            description: Run `vnodeslice doctor`.
        - alert: VnodesliceNoPlanner
          expr: max(vnodeslice_planner) == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No server replica is running the planner.
            description: No slice moves or fails over. Check that etcd accepts writes.
        - alert: VnodesliceHeartbeatsFailing
          expr: |
            sum(rate(vnodeslice_requests_total{resource="heartbeats", code=~"429|5.."}[5m]))
              / sum(rate(vnodeslice_requests_total{resource="heartbeats"}[5m])) > 0.05
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of heartbeats fail."
            description: Members may lose their leases. Check etcd, flow control and the server's CPU.
        - alert: VnodesliceMembersRefused
          # A burst of joins is also told to wait, but only for seconds.
          expr: sum(rate(vnodeslice_members_refused_total{reason=~"full|overloaded"}[2m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: New members are told to wait, because the server or kube-apiserver has no CPU to spare.
            description: Rollouts and scaling of controllers stall. Add CPU or server replicas, or lengthen the leases.
        - alert: VnodesliceAuditLinesDropped
          expr: increase(vnodeslice_audit_lines_dropped_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} has dropped audit lines."
            description: Its standard output is not being read, so writes go unrecorded. Check the node's log collector and disk.
        - alert: VnodesliceBudgetRefusing
          expr: sum by (budget, scope) (increase(vnodeslice_budget_refusals_total[10m])) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The {{ $labels.scope }} budget for {{ $labels.budget }} is refusing requests.
            description: Run `vnodeslice doctor`, which names the namespace and the flag.
        - alert: VnodesliceBudgetNearlyUsed
          expr: |
            max by (budget) (vnodeslice_budget_used{scope="server"})
              / min by (budget) (vnodeslice_budget_limit{scope="server"}) > 0.9
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The server has used {{ $value | humanizePercentage }} of its budget for {{ $labels.budget }}.
            description: Every namespace will be refused. Raise --max-{{ $labels.budget }} and the memory limit.
        - alert: VnodesliceCertificateExpiring
          expr: min by (certificate) (vnodeslice_certificate_expiration_timestamp_seconds) - time() < 21 * 86400
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The {{ $labels.certificate }} certificate expires in {{ $value | humanizeDuration }}.
            description: "`vnodeslice doctor` names the command that renews it."
        - alert: VnodesliceCertificateAboutToExpire
          expr: min by (certificate) (vnodeslice_certificate_expiration_timestamp_seconds) - time() < 3 * 86400
          labels: {severity: critical}
          annotations:
            summary: The {{ $labels.certificate }} certificate expires in {{ $value | humanizeDuration }}.
            description: Every member will pause. `vnodeslice doctor` names the command that renews it.
    - name: vnodeslice-etcd
      rules:
        - alert: VnodesliceEtcdSpaceLow
          expr: max by (member) (vnodeslice_etcd_db_size_bytes / (vnodeslice_etcd_quota_bytes > 0)) > 0.8
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: etcd at {{ $labels.member }} has used {{ $value | humanizePercentage }} of its quota.
            description: Follow "etcd is out of space" in docs/operations/runbooks.md.
        - alert: VnodesliceEtcdAlarm
          expr: max by (alarm) (vnodeslice_etcd_alarm and on (instance, member) vnodeslice_etcd_up == 1) == 1
          labels: {severity: critical}
          annotations:
            summary: etcd has raised {{ $labels.alarm }}, and rejects writes.
            description: In docs/operations/runbooks.md, follow "etcd is out of space", or for CORRUPT, "Restore".
        - alert: VnodesliceEtcdMemberDown
          expr: min by (member) (vnodeslice_etcd_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: etcd at {{ $labels.member }} is unreachable from a server replica.
            description: If a second etcd member goes down, every sharded controller pauses.
        - alert: VnodesliceEtcdSlowDisk
          expr: |
            max by (member) (
              histogram_quantile(0.99, rate(vnodeslice_etcd_wal_fsync_duration_seconds_bucket[10m]))
            ) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: etcd at {{ $labels.member }} takes {{ $value | humanizeDuration }} to sync its WAL.
            description: Every handoff waits for an fsync. Put the WAL on a fast, dedicated volume.
