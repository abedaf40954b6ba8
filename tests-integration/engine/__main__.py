"""Answer prompts with a Llama chat model, on a GPU if there is one."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from .serve import Engine


def main() -> None:
    parser = argparse.ArgumentParser(prog="engine", description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--new-tokens", type=int, default=64, help="the most in an answer")
    parser.add_argument("--fp8", action="store_true", help="keep the cache in fp8")
    parser.add_argument("--keep-pages", type=int, help="evict by attention down to so many pages of 16 tokens")
    options = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        llama = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    except OSError as error:
        parser.error(f"--model could not be loaded: {error}")
    if llama.config.model_type != "llama":
        parser.error(f"--model must be a Llama, got a {llama.config.model_type}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]

    # All answers grow together. Each is printed as it comes, once those before it are whole.
    answers: list[list[int]] = [[] for _ in prompts]
    streamer, current, printed = TextStreamer(tokenizer, skip_special_tokens=True), 0, 0
    try:
        engine = Engine(llama, fp8=options.fp8, keep_pages=options.keep_pages)
        start = time.perf_counter()
        for index, token in engine.generate(prompts, options.new_tokens, tokenizer.eos_token_id):
            answers[index].append(token)
            while current < len(answers) and printed < len(answer := answers[current]):
                print(f"> {options.prompts[current]}\n" * (printed == 0), end="")
                streamer.put(torch.tensor([answer[printed]]))
                printed += 1
                if answer[printed - 1] == tokenizer.eos_token_id or printed == options.new_tokens:
                    streamer.end()
                    current, printed = current + 1, 0
    except ValueError as error:
        parser.error(str(error))
    rate = sum(map(len, answers)) / (time.perf_counter() - start)
    print(f"{rate:.1f} tokens per second; {engine.shared_tokens} prompt tokens came from a shared prefix")


main()
