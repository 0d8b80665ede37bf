"""Graph optimizers: editing a captured graph, and fusing its operators into tile kernels."""
