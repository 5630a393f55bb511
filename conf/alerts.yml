# Prometheus rules for saltern. They expect a scrape job named "saltern".
groups:
  - name: saltern
    rules:
      - alert: SalternDown
        expr: up{job="saltern"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The master {{ $labels.instance }} does not answer"

      - alert: SalternLaneStuck
        expr: saltern_lane_stuck == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.lane }} lane of {{ $labels.instance }} starts no work"
          description: "Look for a disk or a network file system that hangs."

      - alert: SalternNotReady
        expr: saltern_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready; /readyz says why"

      - alert: SalternPillarFailing
        expr: saltern_minions_with_failed_pillar > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} minions of {{ $labels.instance }} hold a failed pillar"
          description: "`master pillar errors` names the file, line and cause."

      - alert: SalternReactionsLost
        expr: increase(saltern_reactor_drops_total[10m]) > 0 or increase(saltern_reactions_total{result="failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Reactions have failed or been dropped"
          description: "The log and `master status` give the cause."

      - alert: SalternGitStale
        expr: saltern_git_failing == 1 and saltern_git_age_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote }} has not been fetched for over half an hour"
          description: "`master status` gives the cause. The last good commits are served."

      - alert: SalternGitPinned
        expr: saltern_git_pinned > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote }} has been pinned for hours, so what is pushed is not served"
          description: "`master git log` says by whom. `master git unpin` ends it."

      - alert: SalternCommitHeld
        expr: saltern_git_held > 0
        labels: {severity: warning}
        annotations:
          summary: "A commit of {{ $labels.remote }} is held back, since pillars would fail with it"
          description: "`master status` gives the errors."

      - alert: SalternOverloaded
        expr: increase(saltern_lane_refusals_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.lane }} lane of {{ $labels.instance }} turns requests away ({{ $labels.reason }})"

      - alert: SalternLimitReached
        expr: increase(saltern_limit_hits_total{limit!~"heal_per_second|rotation_hold_seconds|subscriber_ping_seconds|frame_seconds|keepalive_seconds"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has reached its limit {{ $labels.limit }}"

      - alert: SalternJobsNotStored
        expr: >-
          increase(saltern_jobs_total{result="not_stored"}[10m]) > 0
          or increase(saltern_returns_total{result="not_stored"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its job cache"

      - alert: SalternMinionsAway
        expr: saltern_minions_away > ignoring (state) 0.1 * saltern_keys{state="accepted"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the minions of {{ $labels.instance }} are not connected"

      - alert: SalternConnectionsNearLimit
        expr: sum without (kind) (saltern_connections) > 0.8 * saltern_max_connections
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over four fifths of its connections"
          description: "Raise LimitNOFILE, or connections under saltern:."

      - alert: SalternReloadFailed
        expr: saltern_last_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its configuration, and might not start with it"
