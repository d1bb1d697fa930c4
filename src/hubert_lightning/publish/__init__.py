"""`hubert export`: a folder that can be published, with a model, its card and any codebook."""
