// FlashAttention for a CPU (Dao et al., arXiv 2205.14135), forward and backward.
//
// A block of rows, which are queries, lies across the vector lanes, and all that belongs to it is held transposed.
// The softmax's maximum and sum are then plain vector operations, and keys and values are read by broadcasts.
//
// No two work items write to the same place, so results do not depend on which thread takes which.

#include "backward.h"
#include "decode.h"
#include "forward.h"

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(attention_forward, (Handle<Forward, ForwardJob>), Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(attention_backward, (Handle<Backward, BackwardJob>), Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(attention_decode, (Handle<Decode, DecodeJob>), Binding());
#pragma GCC visibility pop
