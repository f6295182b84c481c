"""Problems: their validation, their kinds, and the standard form that every solver and bound reads."""
