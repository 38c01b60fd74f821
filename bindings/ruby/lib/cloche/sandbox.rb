# frozen_string_literal: true

module Cloche
  # A running guest. It ends when you close it or your program ends. If you forget it, and all that works on it,
  # the garbage collector ends it and discards its changes.
  #
  # With a block, Sandbox.create, Sandbox.connect, #spawn and #attach close what they made when the block ends, and give its value.
  class Sandbox
    # @return [SandboxInfo] what runs it
    attr_reader :info
    # @return [Files] the guest's files
    attr_reader :files

    def self.start_create(request, on_progress = nil, pool: "")
      sandbox = Operation.start(pool, request) do |operation|
        created = operation.result(nil, on_progress)
        new(operation, created["target"], Wire.decode(created["info"], SandboxInfo, nil))
      end
      block_given? ? yield(sandbox) : sandbox
    ensure
      sandbox&.close if block_given?
    end
    singleton_class.alias_method :start_connect, :start_create
    private_class_method :new, :start_create, :start_connect

    def initialize(operation, target, info)
      @operation = operation
      @target = target
      @info = info
      @files = Files.new(self, target)
      # A server must not die whenever the garbage collector happens to run.
      @running = {}.compare_by_identity
    end

    # Answers each request that waits with the block's value, in a thread, until the sandbox is closed. If the
    # block raises, that request is denied and the exception is printed.
    # @yieldparam approval [Approval]
    # @yieldreturn [:once, :sandbox, :deny, :never]
    # @return [Thread]
    def on_approval(&decide)
      Thread.new do
        while (approval = next_approval)
          settle(approval, decide)
        end
      end
    end

    def inspect = "#<#{self.class} #{info.id}>"

    private

    def perform(...) = Operation.run(@target, ...)

    def settle(approval, decide)
      answer(approval.id, decide.call(approval))
    rescue StandardError => e
      begin
        answer(approval.id, :deny)
        warn e.full_message
      rescue Error::ApprovalNotFound, Error::Closed
        nil
      end
    end

    def start_spawn(request)
      process = Operation.start(@target, request) do |operation|
        Process.new(self, operation, operation.result["target"], @running)
      end
      block_given? ? yield(process) : process
    ensure
      process&.close if block_given?
    end
    alias start_attach start_spawn

    def start_decisions(request, &block)
      decisions = Operation.start(@target, request) do |operation|
        operation.result
        Decisions.new(self, operation)
      end
      block ? decisions.each(&block) : decisions
    ensure
      decisions&.close if block
    end
  end
end
