"""`Stitched`, which scores whole sequences from their windows.

| Stage | File | Job |
|---|---|---|
| | `metric` | the class |
| | `records`, `serialization` | the typed records of its state, and their int64 form for checkpoints and collectives |
| | `record_store` | store and move those records |
| update | `batch` | validate a batch, and encode its target |
| | `quantization` | quantize the scores that no other window of the batch supersedes |
| | `score_buffer` | keep pending scores on their device, or spill them to files |
| decode | `scheduler` | when to decode |
| | `genetic_code` | give the decoder the windows' genetic code |
| | `window_index`, `final_intervals` | where the windows lie, and which scores no later window can change |
| | `decoding` | what to decode, and on which rank |
| | `score_reader`, `exchange` | join the nearest windows' scores, from any rank |
| compute | `validation` | reject invalid or inconsistent scores, and repeats that differ |
| | `epoch`, `between_genes` | join the runs of whole sequences, and count |
| | `reference_bases` | sample the DNA at the reference's sites |
| ``keep_scores`` | `lookup` | read probabilities |
| | `tuning`, `cross_validation` | search for the best decoder, and estimate its value on new data |
"""

from .metric import Stitched
from .tuning import Tuning

__all__ = ["Stitched", "Tuning"]
