"""What trained weights give away: marks that training and rounding leave in every model, and that faults destroy."""
