// Prints the median milliseconds of an exec, and the best MB/s of a stream.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math"
	"sort"
	"time"

	"cloche.invalid/cloche"
)

const warmUps, execs, length = 200, 2000, 1_000_000_000

func main() {
	ctx := context.Background()
	sandbox := must(cloche.Create(ctx, cloche.Options{Engine: cloche.EngineProcess}))
	defer sandbox.Close()

	times := make([]float64, warmUps+execs)
	for i := range times {
		start := time.Now()
		if !must(sandbox.Exec(ctx, "/usr/bin/true")).Success {
			log.Fatal("the command failed")
		}
		times[i] = time.Since(start).Seconds() * 1e3
	}
	times = times[warmUps:]
	sort.Float64s(times)

	best := 0.0
	for i := 0; i < 3; i++ {
		start := time.Now()
		process := must(sandbox.Spawn(ctx, "head", "-c", fmt.Sprint(length), "/dev/zero"))
		if read := must(io.Copy(io.Discard, process.Stdout())); read != length {
			log.Fatalf("read %d bytes", read)
		}
		best = math.Max(best, length/1e6/time.Since(start).Seconds())
		process.Close()
	}
	fmt.Printf("%.3f %.0f\n", times[execs/2], best)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
