# The public names. `__init__.py` reads this file, and imports each on its first use.

from . import layers as layers
from . import ops as ops
from .checkpoint.opening import read_checkpoint as read_checkpoint
from .export.build import build as build
from .models.custom import Block as Block
from .models.custom import Function as Function
from .models.custom import LanguageModel as LanguageModel
from .packing import pack as pack
from .runtime.chat import Chat as Chat
from .runtime.engine.sequence import Completion as Completion
from .runtime.model import Model as Model
from .runtime.model import load as load
from .runtime.plain_session import open_session as open_session
from .runtime.state import State as State
from .specs.layers import AttentionSpec as AttentionSpec
from .specs.layers import LatentSpec as LatentSpec
from .specs.layers import RotarySpec as RotarySpec
from .specs.models import MLPSpec as MLPSpec
from .specs.models import NormSpec as NormSpec
from .specs.recurrent import LinearAttentionSpec as LinearAttentionSpec
from .specs.recurrent import ShortConvSpec as ShortConvSpec
from .tracing.graph import Graph as Graph
from .tracing.graph import current_mesh as current_mesh
from .tracing.tensor import Tensor as Tensor
from .util.errors import DamageError as DamageError
from .util.errors import DeviceError as DeviceError
from .util.errors import Error as Error
from .util.errors import FolderError as FolderError
from .util.errors import GraphError as GraphError
from .util.errors import InputError as InputError
from .util.errors import NumericError as NumericError
from .util.errors import OptionError as OptionError
from .util.errors import RankError as RankError
from .util.errors import SourceError as SourceError
from .verification import Report as Report
from .verification import check_graph as check_graph
from .verification import verify as verify

__version__: str
