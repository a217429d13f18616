"""ONNX Runtime's attention operators, written out, on a GPU."""

from tests.passes.expansions import check_native
from tests.passes.test_attention import CALLS, decoding_feeds, group_query, hidden_row, projected, sized_feeds


def test_attention_with_each_samples_length(gpu):
    net, model = projected(mask="ends")
    check_native(model, sized_feeds(net, False, [(2, 5, 0)]), "cuda", 1e-4)


def test_attention_keeps_a_nan_beside_a_query_with_no_keys(gpu):
    model, feed = hidden_row(bool)
    check_native(model, [feed], "cuda", 1e-4)


def test_group_query_attention_appends_to_its_cache(gpu):
    net, model = group_query(packed=True)
    check_native(model, decoding_feeds(net, CALLS[2:4]), "cuda", 1e-4)
