from jax_ext.examples.nerf import main

if __name__ == "__main__":
    main()
