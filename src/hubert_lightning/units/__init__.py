"""Features, quantizers and codebooks, and the cluster and label stages."""
