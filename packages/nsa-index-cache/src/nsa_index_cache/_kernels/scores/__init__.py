"""`out[t, p] = scale[p] * sum over h of weights[t, h] * relu(q[t, h] . key[p])`, for paged or unpaged keys."""
