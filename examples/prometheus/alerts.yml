# increase() misses what a series counted before its first scrape, so the first two rules also take new series.
groups:
  - name: agentwatch
    rules:
      - alert: AgentHalted
        expr: >
          sum by (job, agentwatch_halt_reason) (
            increase(agentwatch_halts_total[5m]) > 0
            or (agentwatch_halts_total > 0 unless agentwatch_halts_total offset 5m)
          )
        annotations:
          summary: "A guard halted a run of {{ $labels.job }}: {{ $labels.agentwatch_halt_reason }}"
          description: "To find it: agentwatch runs --status halted"

      - alert: AgentStalled
        expr: >
          sum by (job) (
            increase(agentwatch_warnings_total{agentwatch_warning_kind="stalled"}[5m]) > 0
            or (
              agentwatch_warnings_total{agentwatch_warning_kind="stalled"}
              unless agentwatch_warnings_total offset 5m
            )
          )
        annotations:
          summary: "A run of {{ $labels.job }} has stopped making progress"

      - alert: AgentSpendHigh
        expr: sum by (job) (increase(agentwatch_cost_usd_total[1h])) > 20
        annotations:
          summary: '{{ $labels.job }} spent ${{ printf "%.2f" $value }} in the last hour'

      - alert: AgentStepsFailing
        expr: >
          sum by (job, agentwatch_step_name) (
            rate(agentwatch_step_duration_seconds_count{agentwatch_status=~"error|timeout"}[10m])
          )
          / sum by (job, agentwatch_step_name) (rate(agentwatch_step_duration_seconds_count[10m])) > 0.5
        for: 5m
        annotations:
          summary: "More than half the calls of {{ $labels.agentwatch_step_name }} fail"

      - alert: AgentBacklog
        expr: min_over_time(agentwatch_mailbox_depth[5m]) > 80
        annotations:
          summary: "The mailbox {{ $labels.agentwatch_mailbox }} has held over 80 messages for 5 minutes"
