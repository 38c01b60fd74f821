# frozen_string_literal: true

require "cloche"
require "minitest/autorun"
require "timeout"
require "tmpdir"

class ClocheTest < Minitest::Test
  # It only keeps a failure from hanging.
  PATIENCE = 60

  def sandbox = @sandbox ||= Cloche::Sandbox.create

  def teardown = @sandbox&.close

  def eventually(what)
    deadline = Time.now + PATIENCE
    sleep 0.01 until (holds = yield) || Time.now > deadline
    assert holds, "waited in vain until #{what}"
  end

  def assert_times_out(&block) = assert_raises(Timeout::Error) { Timeout.timeout(0.3, &block) }

  def assert_unlocked = assert_predicate(sandbox.exec(%W[flock -w #{PATIENCE} /tmp/lock true]), :success?)

  def ruby(script, env = {}, &block)
    IO.popen(env, [RbConfig.ruby, "-e", "$stdout.sync = true; #{script}"], "r+", err: %i[child out], &block)
  end

  # With those that have ended and were not reaped.
  def descendants(pid = Process.pid)
    children = Dir.children("/proc").grep(/\A\d+\z/).select { |other| status(other, "PPid") == pid.to_s }
    children + children.flat_map { |child| descendants(child) }
  end

  def status(pid, key)
    File.read("/proc/#{pid}/status")[/^#{key}:\s*(\S+)/, 1]
  rescue Errno::ENOENT, Errno::ESRCH
    nil
  end

  def descriptors = Dir.children("/proc/self/fd").size
end
