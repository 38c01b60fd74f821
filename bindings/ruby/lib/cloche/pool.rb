# frozen_string_literal: true

module Cloche
  # Keeps sandboxes warm, hands each out once, and makes more in the background.
  #
  # With a block, Pool.create and #take close what they gave when the block ends, and give its value.
  class Pool
    def self.start_create(request, on_progress)
      pool = Operation.start("", request) { |operation| new(operation, operation.result(nil, on_progress)) }
      block_given? ? yield(pool) : pool
    ensure
      pool&.close if block_given?
    end
    private_class_method :new, :start_create

    def initialize(operation, target)
      @operation = operation
      @target = target
    end

    def inspect = "#<#{self.class}>"

    private

    def perform(...) = Operation.run(@target, ...)

    def start_take(request, &block) = Sandbox.send(:start_create, request, pool: @target, &block)
  end
end
