"""The method: the sliding window, rollouts, advantages and the objective. Equation numbers are the paper's."""
