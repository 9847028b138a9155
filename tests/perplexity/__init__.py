"""The audit's verdicts beside the model's own: `make audit-benchmark`. docs/audit-rules.md has the method."""
