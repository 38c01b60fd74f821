# frozen_string_literal: true

# Prints the median milliseconds of an exec, and the best MB/s of a stream.

require "cloche"

LENGTH = 1_000_000_000

def seconds
  start = Process.clock_gettime(Process::CLOCK_MONOTONIC)
  yield
  Process.clock_gettime(Process::CLOCK_MONOTONIC) - start
end

Cloche::Sandbox.create(engine: :process) do |sandbox|
  times = Array.new(2200) { seconds { sandbox.exec("/usr/bin/true").success? or abort "the command failed" } }
  streams = Array.new(3) do
    seconds do
      read = sandbox.spawn("head", "-c", LENGTH.to_s, "/dev/zero") { |process| process.sum { |_, bytes| bytes.bytesize } }
      abort "read #{read} bytes" unless read == LENGTH
    end
  end
  printf("%.3f %.0f\n", times.drop(200).sort[1000] * 1e3, LENGTH / 1e6 / streams.min)
end
