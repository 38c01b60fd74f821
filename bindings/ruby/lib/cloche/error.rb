# frozen_string_literal: true

module Cloche
  # Each code has a subclass, such as Error::FileNotFound. All its text is safe to print.
  class Error < StandardError
    CODE = :internal

    # @return [String, nil] what is wrong; +message+ has this and the hint
    attr_reader :problem
    # @return [String, nil] what to do about it
    attr_reader :hint
    # @return [String, nil] the end of the guest's console, where that helps
    attr_reader :console

    def initialize(problem = nil, hint = nil, console = nil)
      super(hint.nil? || hint.empty? ? problem : "#{problem} (hint: #{hint})")
      @problem = problem
      @hint = hint
      @console = console
    end

    # @return [Symbol] such as +:file_not_found+
    def code = self.class::CODE
  end
end
