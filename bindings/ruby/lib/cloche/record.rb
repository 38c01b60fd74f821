# frozen_string_literal: true

module Cloche
  # Named values that do not change. Wherever a call takes a record, it takes a Hash too.
  class Record
    # Each field's type, as far as Wire needs to know it.
    FIELDS = {}.freeze

    def initialize(**values)
      @values = values.freeze
      freeze
    end

    def to_h = @values.dup

    def deconstruct_keys(_keys) = @values

    def ==(other) = other.instance_of?(self.class) && other.to_h == @values
    alias eql? ==

    def hash = @values.hash

    def inspect
      shown = @values.compact.map do |name, value|
        "#{name}=#{self.class::FIELDS[name] == :hidden ? '[hidden]' : value.inspect}"
      end
      "#<#{self.class} #{shown.join(', ')}>"
    end
    alias to_s inspect
  end
end
