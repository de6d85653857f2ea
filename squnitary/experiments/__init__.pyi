from .cache import use_compilation_cache as use_compilation_cache
from .config import Config as Config
from .config import Data as Data
from .datasets import load_dataset as load_dataset
from .reader import load as load
from .runner import run as run
