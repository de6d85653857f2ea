from squnitary.training.rows import Batch as Batch  # FORWARD
