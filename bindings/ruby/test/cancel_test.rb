# frozen_string_literal: true

require_relative "helper"

class CancelTest < ClocheTest
  Stop = Class.new(StandardError)

  def test_cancelling_create_at_any_moment_leaves_no_process
    cancelled = Enumerator.produce(0.0001) { |wait| wait * 1.5 }.take_while do |wait|
      Timeout.timeout(wait) { Cloche::Sandbox.create { false } }
    rescue Timeout::Error
      true
    end
    refute_empty cancelled
    eventually("no child is left") { GC.start || descendants.empty? }
  end

  def test_an_exception_from_on_progress_cancels_create
    Dir.mktmpdir do |image|
      File.write("#{image}/file", "text")
      assert_raises(Stop) { Cloche::Sandbox.create(image:, on_progress: ->(_) { raise Stop }) }
    end
    eventually("no child is left") { descendants.empty? }
  end

  def test_thread_raise_and_kill_end_the_command
    [->(thread) { thread.raise(Stop) }, :kill.to_proc].each do |interrupt|
      sandbox.files.remove_all("/tmp/up") if @sandbox
      running = sandbox
      thread = Thread.new do
        running.exec("flock", "/tmp/lock", "sh", "-c", "touch /tmp/up; sleep 999")
      rescue Stop
        nil
      end
      eventually("it runs, while this thread does too") { sandbox.exec(%w[test -e /tmp/up]).success? }
      interrupt.call(thread)
      assert thread.join(PATIENCE)
      assert_unlocked
    end
  end

  def test_ctrl_c_interrupts_a_call_and_a_handler_can_close_the_sandbox
    script = <<~RUBY
      require "cloche"
      sandbox = Cloche::Sandbox.create
      trap("INT", "DEFAULT")
      trap("TERM") { sandbox.close }
      2.times do
        puts "waiting"
        sandbox.exec("sleep", "999")
      rescue Interrupt, Cloche::Error => e
        puts e.class
      end
    RUBY
    ruby(script) do |child|
      { INT: "Interrupt\n", TERM: "Cloche::Error::Closed\n" }.each do |signal, wanted|
        assert_equal "waiting\n", child.gets
        eventually("it runs") { descendants(child.pid).any? { |pid| status(pid, "Name") == "sleep" } }
        sleep 0.2
        Process.kill(signal, child.pid)
        assert_equal wanted, Timeout.timeout(PATIENCE) { child.gets }
      end
    end
  end

  def test_an_interrupted_read_loses_nothing_and_leaks_nothing
    process = sandbox.spawn("cat", stdin_piped: true)
    before = descriptors
    20.times { assert_raises(Timeout::Error) { Timeout.timeout(0.005) { process.first } } }
    process << "still here"
    assert_equal [:stdout, "still here"], process.first
    eventually("the descriptors are closed") { descriptors <= before }
  end

  def test_close_ends_a_read_and_a_write_on_other_threads
    process = sandbox.spawn("sleep", "999", stdin_piped: true)
    threads = [-> { process.to_a }, -> { process.write("x" * (64 << 20)) }].map do |call|
      Thread.new { assert_raises(Cloche::Error::Closed, &call) }
    end
    sleep 0.3
    process.close
    threads.each { |thread| assert thread.join(PATIENCE) }
  end

  def test_a_file_that_was_cut_short_cannot_be_closed_as_complete
    kept = nil
    assert_times_out { sandbox.files.writer("/tmp/cut") { |file| (kept = file) << "some" and sleep } }
    assert_raises(Cloche::Error::Closed) { kept.close }
  end
end
