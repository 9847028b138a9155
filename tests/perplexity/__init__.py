"""The audit's verdicts beside the model's own: `make audit-benchmark`. docs/audit.md has the method and the counts."""
