package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"colicuda"
)

// options is the command line.
type options struct {
	model, prompt, logits      string
	ids                        []int32
	newTokens, chunk           int
	temperature                float64
	seed                       int64
	cache                      colicuda.CacheType
	stop, f16, tokenize, bench bool
}

var cacheTypes = map[string]colicuda.CacheType{"f16": colicuda.CacheF16, "f32": colicuda.CacheF32}

// parseOptions returns flag.ErrHelp if it was asked for the usage, and has printed it.
func parseOptions(args []string, usage io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("generate", flag.ContinueOnError)
	flags.StringVar(&o.model, "model", "", "the GGUF `file`, of the llama, qwen3 or qwen3moe architecture")
	flags.StringVar(&o.prompt, "prompt", "", "the `text` to continue, which may spell out special tokens")
	ids := flags.String("ids", "", "a prompt as a `list` of token ids, such as 1,2,3; the output is then ids too")
	flags.IntVar(&o.newTokens, "n", 128, "the new tokens to generate")
	flags.BoolVar(&o.stop, "stop", false, "stop early if the model ends its turn or its text; needs -prompt")
	flags.Float64Var(&o.temperature, "temperature", 0, "sample at this temperature; 0 takes the likeliest token")
	flags.Int64Var(&o.seed, "seed", 0, "the seed for sampling; 0 takes one from the clock")
	flags.StringVar(&o.logits, "logits", "", "write the f32 logits of every prompt position to this `file`")
	flags.IntVar(&o.chunk, "chunk", 512, "prompt tokens per step")
	cache := flags.String("cache", "f16", "the `type` of the KV cache: f16 or f32")
	flags.BoolVar(&o.f16, "f16", false, "let prompts round their operands to f16, which is faster and less exact")
	flags.BoolVar(&o.tokenize, "tokenize", false, "only print the token ids of the prompt")
	flags.BoolVar(&o.bench, "bench", false, "only print tokens a second in decode, prefill and a batch, as JSON")

	flags.SetOutput(io.Discard)
	if err = flags.Parse(args); errors.Is(err, flag.ErrHelp) {
		flags.SetOutput(usage)
		flags.Usage()
	}
	if err != nil {
		return o, err
	}
	if o.seed == 0 {
		o.seed = time.Now().UnixNano()
	}
	var knownCache bool
	o.cache, knownCache = cacheTypes[*cache]
	switch hasText, hasIDs := o.prompt != "", *ids != ""; {
	case flags.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q: a prompt of several words needs quotes", flags.Arg(0))
	case o.model == "":
		err = errors.New("-model is required; -help lists the flags")
	case o.bench && (hasText || hasIDs || o.tokenize || o.logits != ""):
		err = errors.New("-bench takes no -prompt, -ids, -tokenize or -logits")
	case !o.bench && hasText == hasIDs:
		err = errors.New("give either -prompt or -ids")
	case sameFile(o.logits, o.model):
		err = errors.New("-logits names the model's file, and would overwrite it")
	case o.stop && !hasText:
		err = errors.New("-stop needs -prompt")
	case o.newTokens < 0:
		err = fmt.Errorf("-n must be 0 or more, got %d", o.newTokens)
	case o.chunk < 1 || o.chunk > maxCount:
		err = fmt.Errorf("-chunk must be 1 to %d, got %d", maxCount, o.chunk)
	case !(o.temperature >= 0) || math.IsInf(o.temperature, 0):
		err = fmt.Errorf("-temperature must be finite and 0 or more, got %v", o.temperature)
	case !knownCache:
		err = fmt.Errorf("-cache must be f16 or f32, got %q", *cache)
	case hasIDs:
		o.ids, err = parseIDs(*ids)
	}
	return o, err
}

func sameFile(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	return errFirst == nil && errSecond == nil && os.SameFile(first, second)
}

func parseIDs(list string) (ids []int32, err error) {
	for _, field := range strings.Split(list, ",") {
		id, err := strconv.ParseInt(strings.TrimSpace(field), 10, 32)
		if err != nil {
			return nil, fmt.Errorf("-ids has %q, which is not a token id", field)
		}
		ids = append(ids, int32(id))
	}
	return ids, nil
}

func formatIDs(ids []int32) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(ids), "[]"), " ", ",")
}
