"""Whether a checkpoint is its original. A tensor passes only once its difference has been explained."""
