from squnitary.circuit.charges import binary_tree as binary_tree  # FORWARD
from squnitary.circuit.charges import conserving as conserving  # FORWARD
from squnitary.circuit.charges import require_rows_in_sectors as require_rows_in_sectors  # FORWARD
from squnitary.circuit.charges import widened as widened  # FORWARD
from squnitary.circuit.charges import with_units as with_units  # FORWARD
