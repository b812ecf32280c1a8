"""An installed tilefuse optimizes, trains and compiles a model."""

import copy
import warnings

import torch
import transformers

import tilefuse

warnings.simplefilter("error", tilefuse.FallbackWarning)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
)
stock, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 9))
ours = tilefuse.optimize(copy.deepcopy(stock), verbose=False)

for model in (ours, stock):
    model(ids, labels=ids).loss.backward()
torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)))

compiled = torch.compile(stock, backend="tilefuse", dynamic=True)
for model in (ours, compiled):
    with torch.no_grad(), tilefuse.profile() as profile:
        torch.testing.assert_close(model(ids, use_cache=False).logits, stock(ids).logits)
    assert {"attention", "ffn"} <= {record.op for record in profile.records}
assert torch.equal(
    *(
        model.generate(ids, max_new_tokens=8, do_sample=False, pad_token_id=0)
        for model in (ours, stock)
    )
)
print(f"With torch {torch.__version__} and transformers {transformers.__version__}: passed")
