from squnitary.training.history import Score as Score  # FORWARD
