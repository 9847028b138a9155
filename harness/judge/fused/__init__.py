"""What a fused kernel may have computed before it quantized."""
