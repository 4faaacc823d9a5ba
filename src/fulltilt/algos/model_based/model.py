"""The earlier names of two functions of `normaliser`."""

from fulltilt.algos.model_based.normaliser import prediction_origin, state_features

features_of, origin_of = state_features, prediction_origin
