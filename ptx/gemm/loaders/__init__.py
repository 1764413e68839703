"""What fills a stage: the weights by TMA or `cp.async`, the tokens by `cp.async`, and the scales of both."""
