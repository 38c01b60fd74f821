# frozen_string_literal: true

require_relative "helper"

class LifetimeTest < ClocheTest
  def test_a_block_that_raises_still_keeps_the_changes
    Dir.mktmpdir do |workspace|
      kept = nil
      assert_raises(IOError) do
        Cloche::Sandbox.create(workspace:) { |made| (kept = made).files.write("notes", "new\n") or raise IOError }
      end
      assert_includes kept.diff, "+new"
    end
  end

  def test_a_killed_owner_leaves_no_process
    ruby('require "cloche"; kept = Cloche::Sandbox.create.spawn("sleep", "999"); puts "up"; gets') do |child|
      assert_equal "up\n", child.gets
      started = descendants(child.pid)
      Process.kill(:KILL, child.pid)
      assert_operator started.size, :>=, 3
      eventually("they are gone") { started.all? { |pid| [nil, "Z"].include?(status(pid, "State")) } }
    end
  end

  def test_a_sandbox_ends_only_once_nothing_uses_it
    # On threads, whose stacks then hold no stale reference.
    Thread.new do
      files = Thread.new { Cloche::Sandbox.create.tap { |made| made.spawn("sh", "-c", "sleep 1; touch /tmp/done") }.files }.value
      eventually("the forgotten process is done") { GC.start || files.list("/tmp").map(&:name).include?("done") }
    end.join
    eventually("the sandbox has ended") { GC.start || descendants.empty? }
  end

  def test_a_forked_child_makes_its_own_and_leaves_its_parents
    script = <<~RUBY
      require "cloche"
      sandbox = Cloche::Sandbox.create
      Process.wait(fork do
        print Cloche::Sandbox.create { |own| own.exec("echo", "child").stdout }
        sandbox.exec("true")
      rescue Cloche::Error => e
        puts e.code
      end)
      print sandbox.exec("echo", "parent").stdout
    RUBY
    assert_equal "child\nclosed\nparent\n", ruby(script, &:read)
  end

  def test_a_thousand_sandboxes_leak_nothing
    before, after = [200, 1000].map do |count|
      Array.new(4) { Thread.new { (count / 4).times { Cloche::Sandbox.create.close } } }.each(&:join)
      eventually("no child is left") { descendants.empty? }
      open = descriptors
      3.times { GC.start }
      { open:, objects: GC.stat(:heap_live_slots), kibibytes: status(Process.pid, "RssAnon").to_i }
    end
    assert_operator after[:open], :<=, before[:open]
    assert_operator after[:objects], :<, before[:objects] + 1000
    assert_operator after[:kibibytes], :<, before[:kibibytes] + (4 << 10)
  end
end
