# frozen_string_literal: true

# Makes the calls of tests/sdk/scenario.py, through the public interface.

require "cloche"
require "json"
require "timeout"

class Player
  def play(call:, arguments:, options:, cancel_after: nil)
    progress = []
    @on_progress = ->(report) { progress << report.step }
    result = Timeout.timeout(cancel_after) { perform(call, *from_wire(arguments), **from_wire(options)) }
    { result: to_wire(result), progress: }
  rescue Timeout::Error
    { cancelled: true }
  rescue Cloche::Error => e
    { error: { code: e.code, message: e.problem, hint: e.hint } }
  end

  private

  def perform(call, *arguments, **options)
    case call
    when "create" then (@sandbox = Cloche::Sandbox.create(**options, on_progress: @on_progress)).info
    when "sandbox.on_approval" then @sandbox.on_approval { |approval| approval.path.delete_prefix("/").to_sym } && nil
    when "connect" then (@sandbox = Cloche::Sandbox.connect(*arguments)).info
    when "pool.create" then (@pool = Cloche::Pool.create(*arguments, **options)) && nil
    when "pool.take" then (@sandbox = @pool.take).info
    when "sandbox.attach" then (@process = @sandbox.attach(*arguments)) && nil
    when "sandbox.spawn" then (@process = @sandbox.spawn(*arguments, **options)) && nil
    when "sandbox.decisions" then (@decisions = @sandbox.decisions) && nil
    when "decisions.next" then @decisions.shift
    when "process.read_until" then read_until(*arguments)
    when "files.reader" then @sandbox.files.reader(*arguments, **options).to_a.join.b
    when "files.writer" then @sandbox.files.writer(arguments[0], **options) { |file| file << arguments[1] } && nil
    when "self_test.panic"
      operation = Cloche.const_get(:Operation)
      operation.run("", operation::Request.new(call, {}, {}), nil)
    else
      group, name = call.split(".")
      owner = { "sandbox" => @sandbox, "files" => @sandbox&.files, "process" => @process, "pool" => @pool }
      method = owner.fetch(group) { Cloche.const_get(group.capitalize) }.public_method(name)
      options[:on_progress] = @on_progress if method.parameters.include?(%i[key on_progress])
      method.call(*arguments, **options)
    end
  end

  def read_until(text)
    read = { stdout: String.new, stderr: String.new }
    @process.each do |channel, bytes|
      read[channel] << bytes
      break if !text.empty? && read[:stdout].include?(text.b)
    end
    read
  end

  def from_wire(value)
    case value
    in { "$hex": hex } then [hex].pack("H*")
    in Hash then value.transform_values { |each| from_wire(each) }
    in Array then value.map { |each| from_wire(each) }
    else value
    end
  end

  def to_wire(value)
    case value
    when Hash, Cloche::Record then value.to_h.transform_values { |each| to_wire(each) }
    when Array then value.map { |each| to_wire(each) }
    when String then value.encoding == Encoding::BINARY ? { "$hex": value.unpack1("H*") } : value
    else value
    end
  end
end

player = Player.new
$stdout.sync = true
$stdin.each_line { |line| puts JSON.generate(player.play(**JSON.parse(line, symbolize_names: true))) }
