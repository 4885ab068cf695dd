"""What is done with a trained model: samples, likelihoods, scores, sweeps and their pictures."""
