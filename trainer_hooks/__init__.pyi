# The public names. `__init__.py` reads this list, and imports each name at its first use.

from .base.kernels import Kernel as Kernel
from .base.kernels import KernelSpec as KernelSpec
from .base.kernels import register_kernel as register_kernel
from .base.part import Binding as Binding
from .base.part import Part as Part
from .checkpoint.plan import Restored as Restored
from .checkpoint.restore import restore as restore
from .checkpoint.resume import resume as resume
from .checkpoint.ssd_tables import load_tables as load_tables
from .checkpoint.ssd_tables import save_tables as save_tables
from .loops.batches import Batches as Batches
from .model.attachment import attach as attach
from .model.installation import install as install
from .model.ssd_modules import ssd_modules as ssd_modules
from .reports.allocations import attribute_allocations as attribute_allocations
from .reports.memory import memory_report as memory_report
from .ssd.bags import SSDEmbeddingBags as SSDEmbeddingBags
from .ssd.kvdb import EmbeddingKVDB as EmbeddingKVDB
from .ssd.table import SSDTable as SSDTable
from .stream.stream import Stream as Stream
from .stream.streamer import RawEmbeddingStreamer as RawEmbeddingStreamer
from .torchrec.custom_sharders import kernel_plan as kernel_plan
from .torchrec.custom_sharders import kernel_sharders as kernel_sharders
