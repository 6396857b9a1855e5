"""The detectors of classifiers, which give a verdict on a whole text."""
