"""Cross-validation that shares work between hyperparameter settings: `GridSearchCV` and `svmqp tune`."""
