# frozen_string_literal: true

require_relative "helper"
require "stringio"

class StreamsTest < ClocheTest
  NOISE = Random.new(7).bytes(8 << 20)

  def test_bytes_pass_exactly_through_all_three_streams
    read = { stdout: String.new, stderr: String.new }
    status = sandbox.spawn("sh", "-c", "tee /tmp/copy; cat /tmp/copy >&2; exit 3", stdin_piped: true) do |process|
      Thread.new { (process << NOISE).close_stdin }
      process.each { |channel, bytes| read[channel] << bytes }
    end
    assert read.values == [NOISE, NOISE], "the bytes changed"
    assert_equal 3, status.exit_code
  end

  def test_files_stream_both_ways
    sandbox.files.writer("/tmp/noise") { |file| IO.copy_stream(StringIO.new(NOISE), file) }
    assert sandbox.files.reader("/tmp/noise").to_a.join == NOISE, "the bytes changed"
    assert_raises(Cloche::Error::FileFailed) { sandbox.files.writer("/usr/read-only").write(NOISE) }
  end

  def test_unread_output_holds_the_command_up
    process = sandbox.spawn("head", "-c", "64M", "/dev/zero")
    assert_raises(Timeout::Error) { Timeout.timeout(2) { process.wait } }
    assert_equal(64 << 20, process.sum { |_, bytes| bytes.bytesize })
  end

  def test_unread_input_holds_the_writer_up
    process = sandbox.spawn("sleep", "999", stdin_piped: true)
    written = 0
    assert_raises(Timeout::Error) { Timeout.timeout(1) { 8.times { written += process.write(NOISE) } } }
    assert_equal 0, written
  end

  def test_decisions_are_enumerable
    decisions = sandbox.decisions
    assert_times_out { decisions.first }
    sandbox.exec("curl", "-s", "http://denied.test/")
    sandbox.close
    assert_includes decisions.map { |each| [each.decision, each.host] }, [:deny, "denied.test"]
  end

  # It hands control back to the test at each wait.
  class Scheduler
    def io_wait(io, _events, _timeout) = Fiber.yield(io)
    def block(*) = raise(NotImplementedError)
    def unblock(*) = raise(NotImplementedError)
    def kernel_sleep(*) = raise(NotImplementedError)
  end

  def test_a_wait_is_left_to_the_fiber_scheduler
    running = sandbox
    awaited, output = Thread.new do
      Fiber.set_scheduler(Scheduler.new)
      fiber = Fiber.new { running.exec("echo", "hello") }
      io = fiber.resume
      IO.select([io])
      [io, fiber.resume(IO::READABLE)]
    end.value
    assert_kind_of IO, awaited
    assert_equal "hello\n", output.stdout
  end
end
