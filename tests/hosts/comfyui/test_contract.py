"""The fake shows a node what ComfyUI does."""

import pytest
from hosts.comfyui.clips import PROMPTS, latents, schedule
from hosts.comfyui.fake import Fake


def trace(host, batched):
    """All that the node reads in a run with guidance and two windows, in order."""
    seen, prompts, model = [], {}, host.windows(host.wan(), 2, 1)

    def sample(executor, guider, sigmas, extra_args, *rest):
        sampler, base, options = executor.class_obj, guider.inner_model, extra_args["model_options"]
        seen.append((sampler.sampler_function.__name__, sampler.extra_options, sigmas.tolist(), len(rest)))
        seen.append((options["context_handler"].context_schedule.name, base.model_sampling.percent_to_sigma(0.5)))
        model = base.diffusion_model
        seen.append((type(model).__name__, model.patch_size, model.ref_conv, len(model.blocks)))
        return executor(guider, sigmas, extra_args, *rest)

    def predict(executor, base, conds, x, sigma, options):
        prompts.update({prompt["uuid"]: branch for branch, each in enumerate(conds) for prompt in each})
        seen.append((x.shape, sigma.tolist(), options["transformer_options"]["context_window"].index_list))
        outputs = executor(base, conds, x, sigma, options)
        seen.append([each.shape for each in outputs])
        return outputs

    def apply(executor, x, sigma, c_concat, c_crossattn, control, options, **inputs):
        seen.append((x.shape, sigma.tolist(), c_crossattn.shape, [prompts[each] for each in options["uuids"]]))
        return executor(x, sigma, c_concat, c_crossattn, control, options, **inputs)

    def attend(stock, *args, **keywords):
        options, output = keywords["transformer_options"], stock(*args, **keywords)
        seen.append(([each.shape for each in (*args, output)], sorted(keywords), options["block_index"]))
        return output

    for kind, wrapper in (("sampler_sample", sample), ("calc_cond_batch", predict), ("apply_model", apply)):
        model.add_wrapper_with_key(kind, "trace", wrapper)
    model.model_options["transformer_options"]["optimized_attention_override"] = attend
    host.sample(model, latents(frames=3), schedule(2), PROMPTS, batched=batched)
    return seen


@pytest.mark.parametrize("batched", [True, False])
def test_the_fake_makes_the_calls_that_comfyui_does(real, batched):
    assert trace(Fake(), batched) == trace(real, batched)
